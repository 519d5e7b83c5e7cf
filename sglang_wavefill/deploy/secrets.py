"""Keeps credentials out of what we quote, by showing only what is known to be harmless."""

import json
import re
from collections.abc import Sequence
from typing import Any

from sglang_wavefill.engines.common.args import FLAGS_VARIABLE
from sglang_wavefill.engines.registry import ENGINES, LAUNCHERS, launch_end
from sglang_wavefill.settings import FIELDS, PREFIX

HIDDEN = "REDACTED"
MAX_SHOWN = 2_000

_OPTION = re.compile(r"(--[a-z][a-z\d_.-]*|-[A-Za-z]\w{0,2}(?:\.[a-z_.]+)?|--)(?:=(.*))?", re.S)
# A key in base64 may end in equals signs.
_ASSIGNMENT = re.compile(r"([A-Z][A-Z\d_]*|[a-z_]+)=([^=].*)", re.S)
_NUMBERS = re.compile(r"-?\d[\d., ]*(e-?\d+|[kKmMgG]i?|x)?")
_WORD, _PATH = re.compile(r"[\w.-]{1,40}"), re.compile(r"[\w ./~+-]+")
_HOST = r"(?:[\w.-]+|\[[\da-fA-F:]+\])(?::\d+)?"
_URL = re.compile(rf"(\w+://)([^/?#]*@)?({_HOST})(/[\w./~+-]*)?([?#][^@]*)?")
_MODULES = "|".join(re.escape(module) for launcher in LAUNCHERS for module in launcher.modules)
_IMAGES = "|".join(re.escape(launcher.image) for launcher in LAUNCHERS)
# These are harmless wherever they stand: small numbers, switches, and programs that start servers.
_ANYWHERE = re.compile(
    r"|-?\d{1,2}|(?i:true|false|auto|none|stock|wavefill)|ab|run|exec|all"
    rf"|{_MODULES}|({_IMAGES})(:[\w.-]+)?"
    rf"|([\w.~/-]*/)?(python[\d.]*|{'|'.join(ENGINES)}|serve|env|bash|sh|docker|uv"
    r"|[\w.-]+\.(sh|py))"
)

# Any other value is harmless only if its name says what it is, since a key may be a number too.
_NUMBER_NAME = re.compile(
    r"(.* )?(max|min|num|size|sizes|len|length|tokens|requests|bytes|bs|port|fraction|ratio"
    r"|utilization|timeout|interval|topk|seed|devices|rounds|concurrency|gate)( .*)?"
)
_CHOICE_NAME = re.compile(
    r"(.* )?(backend|dtype|format|mode|method|algorithm|algo|policy|parser|quantization|level"
    r"|device|engine|unit)"
)
_PATH_NAME = re.compile(
    r"(.* )?(model|model name|tokenizer|path|pythonpath|dir|config|template|prompts|out|chart)"
)
_ADDRESS_NAME = re.compile(r"(.* )?(url|host|addr)")
# After any other option, a word like `A1=b` is that option's value.
_BEFORE_VARIABLES = ("", "--", "-e", "--env", "-i")
# A key may begin with dashes, and so look like the next option.
_KEY_OPTION = re.compile(r"--(.*[-_])?(key|token|secret|password)")
# The value of each of these is itself a list of words.
_HOLD_WORDS = ("--arm", "--baseline", "-c", FLAGS_VARIABLE)


def redacted(words: Sequence[str]) -> list[str]:
    """Return a command with every value hidden that is not known to be harmless.

    >>> redacted(["HF_TOKEN=a", "vllm", "serve", "org/m", "--api-key", "1234", "--port", "8000"])
    ['HF_TOKEN=REDACTED', 'vllm', 'serve', 'org/m', '--api-key', 'REDACTED', '--port', '8000']
    """
    kept, option, model_index = [], "", launch_end(words)
    for index, word in enumerate(words):
        name, option = "model" if index == model_index else option, ""
        may_assign = name in _BEFORE_VARIABLES
        if _KEY_OPTION.fullmatch(name) or len(word) > MAX_SHOWN:
            kept.append(HIDDEN)
        elif match := _OPTION.fullmatch(word) or (may_assign and _ASSIGNMENT.fullmatch(word)):
            name, value = match.groups()
            if value is None:
                option = name
            kept.append(name if value is None else f"{name}={redacted_value(name, value)}")
        elif len(parts := word.split()) > 1 and _OPTION.fullmatch(parts[0]):
            kept.append(" ".join(redacted(parts)))
        else:
            kept.append(redacted_value(name, word))
            option = name if word.isdecimal() else ""  # An option may take a list of numbers.
    return kept


def redacted_value(name: str, value: str) -> str:
    """Return the value of an option, a variable or a JSON key, with any possible secret hidden.

    >>> redacted_value("model", "s3://me:key@bucket/llama?signature=a")
    's3://REDACTED@bucket/llama?REDACTED'
    >>> redacted_value("--extra-config", '{"method": "mtp", "access": "a"}')
    '{"method": "mtp", "access": "REDACTED"}'
    """
    if len(value) > MAX_SHOWN:
        return HIDDEN
    if name in _HOLD_WORDS:
        return " ".join(redacted(value.split()))
    if value.startswith("{"):
        try:
            return json.dumps(_redacted_json(name, json.loads(value)))
        except (ValueError, RecursionError):
            return HIDDEN
    spaced = re.sub(r"[-_.]+", " ", name).strip().lower()
    if _ADDRESS_NAME.fullmatch(spaced):
        return redacted_url(value)
    if _PATH_NAME.fullmatch(spaced) or {name.upper(), PREFIX + name.upper()} & FIELDS.keys():
        return value if _PATH.fullmatch(value) else redacted_url(value, keep_path=True)
    harmless = (
        _ANYWHERE.fullmatch(value)
        or (_NUMBER_NAME.fullmatch(spaced) and _NUMBERS.fullmatch(value))
        or (_CHOICE_NAME.fullmatch(spaced) and _WORD.fullmatch(value))
    )
    return value if harmless else HIDDEN


def redacted_url(url: str, keep_path: bool = False) -> str:
    """Return a URL without its user, query or path, since a proxy may take its key in the path.

    >>> redacted_url("https://proxy:8443/key"), redacted_url("127.0.0.1:30000")
    ('https://proxy:8443/REDACTED', '127.0.0.1:30000')
    """
    if not (match := _URL.fullmatch(url)):
        return url if re.fullmatch(f"{_HOST}|::1?|", url) else HIDDEN
    scheme, user, host, path, query = match.groups("")
    path = path if keep_path or path in ("", "/") else f"/{HIDDEN}"
    return f"{scheme}{user and f'{HIDDEN}@'}{host}{path}{query and f'?{HIDDEN}'}"


def _redacted_json(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key if re.fullmatch("[a-z_]+", key) else HIDDEN: _redacted_json(key, item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_redacted_json(name, item) for item in value]
    return value if (shown := redacted_value(name, str(value))) == str(value) else shown
