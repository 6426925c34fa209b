"""Loading the gateway's TLS certificate."""

import ssl
from typing import NoReturn

from speechfleet.contract.errors import SettingsError
from speechfleet.contract.settings import GatewaySettings


def server_context(settings: GatewaySettings) -> ssl.SSLContext | None:
    """The context for `tls_certificate` and `tls_key`, or None if the gateway is to speak plain HTTP."""
    certificate, key = settings.tls_certificate, settings.tls_key
    if not (certificate and key):
        return None

    def refuse_passphrase() -> NoReturn:
        """OpenSSL would otherwise wait for one at the terminal."""
        raise _refusal(f"gateway.tls_key {key} has a passphrase. Give a copy that has none.")

    for name, path in (("tls_certificate", certificate), ("tls_key", key)):
        try:
            path.open("rb").close()
        except OSError as error:
            raise _refusal(f"Can't read gateway.{name} {path}: {error.strerror}.") from None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, refuse_passphrase)
    except ssl.SSLError:
        raise _refusal(
            f"gateway.tls_certificate {certificate} and tls_key {key} are not a certificate and its private key, "
            "in PEM."
        ) from None
    return context


def _refusal(message: str) -> SettingsError:
    return SettingsError("invalid_settings", message)
