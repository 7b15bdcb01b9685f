"""Access from a phone on the same network: IP addresses, a TLS certificate and a QR code."""

import hashlib
import io
import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import IPv4Address

import ifaddr
import segno
import trustme

from nndvs.errors import NndvsError

LOOPBACK_ADDRESS = "127.0.0.1"
# The interfaces of containers, virtual machines and VPNs, which a phone can rarely reach.
_VIRTUAL_INTERFACE_PREFIXES = (
    *("docker", "br-", "bridge", "veth"),
    *("virbr", "vmnet", "vbox"),
    *("tun", "utun", "tap", "wg", "tailscale"),
)


def get_lan_addresses() -> list[str]:
    """Return this computer's IPv4 addresses, starting with the one that a phone most likely reaches.

    No packet is sent. Raise `NndvsError` if there are only loopback and link-local addresses.
    """
    candidates = []
    for adapter in ifaddr.get_adapters():
        is_virtual = adapter.name.startswith(_VIRTUAL_INTERFACE_PREFIXES)
        for address in (IPv4Address(entry.ip) for entry in adapter.ips if entry.is_IPv4):
            if not (address.is_loopback or address.is_link_local):
                rank = (is_virtual, not address.is_private, not str(address).startswith("192.168."))
                candidates.append((rank, str(address)))
    if not candidates:
        raise NndvsError("This computer has no network address. Join the phone's Wi-Fi network, or omit --lan.")
    return [address for _, address in sorted(candidates, key=lambda candidate: candidate[0])]


def create_tls_context(addresses: list[str]) -> tuple[ssl.SSLContext, str]:
    """Return a server TLS context with a new key and certificate for `addresses`, and its SHA-256 fingerprint."""
    now = datetime.now(UTC)
    certificate = trustme.CA(organization_name="nndvs demo").issue_cert(
        *addresses,
        organization_name="nndvs demo",
        not_before=now - timedelta(days=1),  # Allows for clock skew on the phone.
        not_after=now + timedelta(days=30),
    )
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    certificate.configure_cert(context)
    der_certificate = ssl.PEM_cert_to_DER_cert(certificate.cert_chain_pems[0].bytes().decode())
    return context, hashlib.sha256(der_certificate).hexdigest()


def render_qr_code(url: str) -> list[str]:
    """Return a QR code of `url` as lines of block characters, to be printed white on black."""
    buffer = io.StringIO()
    segno.make_qr(url).terminal(buffer, border=2, compact=True)
    return buffer.getvalue().splitlines()
