"""Replace email and IP addresses. Each kind has one stand-in, so the result does not depend on the records before."""

import ipaddress
import re
from collections import Counter
from collections.abc import Callable, Sequence

# All three are reserved for documentation.
EMAIL_STAND_IN = "email@example.com"
IP_STAND_INS = {4: "192.0.2.1", 6: "2001:db8::1"}

# Letters of scripts with spaces. A Chinese sentence runs up to an address with no space between them.
_LETTER = "A-Za-zÀ-ÖØ-öø-ӿ"
_INVISIBLE = "\u00ad\u200b"  # a page may have these wherever a line can break
_ATOM = rf"[{_LETTER}{_INVISIBLE}0-9_%+-]"
# In JSON and in code, an escape such as \n is no part of the address after it.
_ESCAPE = r"(?:[nrt]|u[0-9A-Fa-f]{4})"
_AFTER_ESCAPE = r"(?<=\\[nrt])|(?<=\\u[0-9A-Fa-f]{4})"
_STARTS_WORD = r"(?:(?<![A-Za-z0-9].)|(?<=\\[nrt].)|(?<=\\u[0-9A-Fa-f]{4}.))"  # of the character before it
EMAIL = re.compile(
    rf"(?:(?<!{_ATOM})(?!(?<=\\){_ESCAPE})|{_AFTER_ESCAPE}){_ATOM}++(?:[.']{_ATOM}++){{0,10}}+"
    rf"\.?[@＠](?:[{_LETTER}{_INVISIBLE}0-9_-]++\.)+"
    rf"(?!(?:png|jpe?g|gif|svg|webp)\b)(?:xn--[a-z0-9]+|[{_LETTER}]{{2,}})"  # icon@2x.png is a file
)
# Not a part of a longer word or number, such as the version v1.2.3.4.5.
IPV4 = re.compile(rf"[0-9]{_STARTS_WORD}(?<![0-9]\..)[0-9]{{0,2}}(?:\.[0-9]{{1,3}}){{3}}(?![0-9]|\.[0-9])")
# Only the ranges that are in use, and three groups at least, since `A::B` and `items[2000::2]` are code.
IPV6 = re.compile(
    rf"[23fF]{_STARTS_WORD}"
    r"[0-9A-Fa-f]{3}(?::{1,2}[0-9A-Fa-f]{1,4}(?![A-Za-z0-9])){1,7}(?:::(?![A-Za-z0-9]))?"
)


def redact(text: str, kinds: Sequence[str], counts: Counter[str]) -> str:
    """Replace the addresses of these kinds, and add their numbers to `counts`."""

    def replacer(count: str, choose: Callable[[str], str | None]) -> Callable[[re.Match[str]], str]:
        def replace(found: re.Match[str]) -> str:
            stand_in = choose(found[0])
            counts[count] += stand_in is not None
            return stand_in or found[0]

        return replace

    if "email" in kinds and ("@" in text or "＠" in text):
        text = EMAIL.sub(replacer("redacted_emails", lambda _: EMAIL_STAND_IN), text)
    if "ip" in kinds:
        text = IPV6.sub(replacer("redacted_ips", _choose_ipv6_stand_in), text)
        text = IPV4.sub(replacer("redacted_ips", _choose_ipv4_stand_in), text)
    return text


def _choose_ipv4_stand_in(spelling: str) -> str | None:
    """Loopback, 0.0.0.0 and masks point at nobody, so they stay."""
    numbers = list(map(int, spelling.split(".")))
    return IP_STAND_INS[4] if max(numbers) < 256 and numbers[0] not in (0, 127, 255) else None


def _choose_ipv6_stand_in(spelling: str) -> str | None:
    try:
        address = ipaddress.IPv6Address(spelling)
    except ValueError:
        return None
    return IP_STAND_INS[6] if address.is_link_local or spelling.count(":") > 2 else None
