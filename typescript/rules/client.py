"""What the session needs: the numbers of the choice of node, cover, resending and the wallet."""

from rules._values import pick
from underseal import _options
from underseal._report import NO_PROTECTION
from underseal._session import (
    ahead,
    challenge,
    delivery,
    kept,
    lag,
    relay,
    response,
    selection,
    session,
    survey,
    verification,
)
from underseal._state import issuer, refill, token_source, twins, wallet
from underseal_core import dates
from underseal_core.bhttp import decoder
from underseal_core.choice import credit, fleet, rules
from underseal_core.cover import coding, pace, padding, unshaper
from underseal_core.minimal.table.routes import ROUTES
from underseal_core.ohttp import framing, hpke, media
from underseal_core.protocol import constants, token_keys
from underseal_core.tokens import batch, blind_rsa, issuance, type2

RECORDS = {"Credit": credit.Credit, "WalletContents": wallet._Contents}


def _size_classes() -> list[int]:
    classes = [padding.size_class(0)]
    while (following := padding.size_class(classes[-1] + 1)) <= constants.MAX_SEALED_REQUEST:
        classes.append(following)
    return classes


FILES = {
    "choice": {
        **pick(credit, "UNIT CEILING REFILL FIRST_PAUSE LONGEST_PAUSE MEMORY"),
        **pick(fleet, "FIRST_BACK_OFF LONGEST_BACK_OFF"),
        **pick(rules, "AHEAD _RESERVES"),
    },
    "cover": {
        **pick(coding, "CODING HEAD DATA END ABORT CLOSING ENVELOPE TEXT COPY STAMP SHORT_TEXT"),
        **pick(coding, "MAX_ENVELOPE MAX_TEXTS MAX_COPIES _MAX_CONTENT_TYPE"),
        **pick(unshaper, "MAX_ANSWER MAX_CLOSING"),
        **pick(pace, "FRAME"),
        "TEXT_HOLE": coding.TEXT_HOLE[0],
        "STAMP_HOLE": coding.STAMP_HOLE[0],
        "SEPARATORS": {kind: separator.decode() for kind, separator in coding.SEPARATORS.items()},
        "CLOSING_EVENTS": {path: [end.decode() for end in r.ends] for path, r in ROUTES.items()},
        "SIZE_CLASSES": _size_classes(),
    },
    "ohttp": {
        **pick(media, "REQUEST RESPONSE CHUNKED_REQUEST CHUNKED_RESPONSE PROBLEM KEY_PROBLEM"),
        **pick(framing, "MAX_CHUNK"),
        **pick(hpke, "TAG_SIZE"),
        **pick(decoder, "MAX_HEAD"),
    },
    "session": {
        "NO_PROTECTION": NO_PROTECTION,
        **pick(_options, "DEFAULT_TIMEOUT"),
        **pick(kept, "MAX_KEPT"),
        **pick(session, "_KEYS_WAIT"),
        **pick(relay, "CONNECT_TIMEOUT SILENCE_TIMEOUT HUNG HUNG_AT_MOST OUTAGE SLOW_UPLINK"),
        **pick(verification, "CHALLENGE_TIMEOUT MARGIN _WAKING AT_ONCE"),
        **pick(challenge, "_MAX_TILE_ROUNDS"),
        **pick(selection, "RECENT RESTART_WAIT"),
        **pick(delivery, "REDRAWS _RESEALS _PROVOKED _NOT_HERE _UNABLE"),
        **pick(response, "_SLOWEST_LINK _TLS_RECORD _LINGER _LONGEST_ERROR"),
        **pick(lag, "STALLED _BEAT _UPLINK"),
        **pick(ahead, "MEAN_WAIT MEAN_LOOK IDLE _RENEW _RECHECK"),
        **pick(twins, "MAX_MACHINES _SPARE_RUNS"),
        **pick(survey, "ROUNDS"),
        **pick(dates, "WARNING_TIME"),
        "SURVEY_OUTAGE": survey.OUTAGE,
    },
    "tokens": {
        **pick(token_keys, "MIN_LIFETIME"),
        "KEY_CLOCK_SKEW": token_keys.CLOCK_SKEW,
        **pick(type2, "TOKEN_TYPE KEY_BITS SIGNATURE_SIZE TOKEN_SIZE _BEFORE_N _AFTER_N"),
        **pick(blind_rsa, "SALT_SIZE"),
        "EXPONENT": blind_rsa.E,
        **pick(batch, "REQUEST_TYPE RESPONSE_TYPE"),
        "MAX_BATCH_SIZE": batch.MAX_SIZE,
        **pick(issuance, "REQUEST_PATH QUOTA_EXHAUSTED"),
        "ISSUER_TIMEOUT": issuer._TIMEOUT,
        **pick(wallet, "SPACING REST _LAG"),
        **pick(token_source, "BATCH MAX_TOKENS"),
        **pick(refill, "TICK LATE LOW"),
    },
}
