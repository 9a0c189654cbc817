from dalsegno.failures.secrets import registered


def redact(text: str) -> str:
    for secret in tuple(registered):
        text = text.replace(secret, "[redacted]")
    return text
