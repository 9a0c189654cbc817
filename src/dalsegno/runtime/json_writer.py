"""Write JSON without the set-up that `JSONEncoder.encode` repeats, which is most of a small value's cost."""

import json.encoder
from collections.abc import Callable


def json_writer(options: json.JSONEncoder) -> Callable[[object], str]:
    """Return what `options.encode` does, except that data which holds itself raises `RecursionError`."""
    quote = json.encoder.encode_basestring_ascii if options.ensure_ascii else json.encoder.encode_basestring
    separators = options.key_separator, options.item_separator
    write = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
        None, options.default, quote, None, *separators, options.sort_keys, False, options.allow_nan
    )
    return lambda value: "".join(write(value, 0))
