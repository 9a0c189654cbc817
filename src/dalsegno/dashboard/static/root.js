// The cookie is sent only under a root that auth.py chooses. This keeps that root in localStorage, which no other
// port can read, and takes a typed address or an old bookmark there. It is served without the token.

const root = location.pathname.match(/^\/[0-9a-f]{24}(?=\/)/)?.[0] ?? "";
const known = localStorage.getItem("root");

if (!document.getElementById("sign-in")) {
  if (root) localStorage.setItem("root", root);
} else if (known && known !== root) {
  location.replace(known + location.pathname.slice(root.length) + location.search + location.hash);
}
