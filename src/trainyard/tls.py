"""Creates the TLS context for servers that may use a private certificate authority."""

import ssl

from urllib3.util import create_urllib3_context, resolve_cert_reqs


def create_tls_context(cert_reqs: int | str | None = None) -> ssl.SSLContext:
    """Return urllib3's default context without `VERIFY_X509_STRICT`. urllib3 loads the CA certificates later.

    Python 3.13 enables that flag by default. The flag rejects a CA without a key usage extension, which older MicroK8s
    and EKS clusters have, and which kubectl and the AWS SDKs accept. The chain, the validity period and the host name
    are still verified.

    Args:
        cert_reqs: The connection pool's `cert_reqs` option. None requires a valid certificate.
    """
    context = create_urllib3_context(cert_reqs=resolve_cert_reqs(cert_reqs))
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
