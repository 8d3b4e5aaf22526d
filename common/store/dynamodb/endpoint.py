"""The endpoint and CA bundle that the AWS SDK would use for a request."""

import os
from typing import Any

from yarl import URL


async def resolve_endpoint(client: Any) -> tuple[str, str]:
    """Return the URL and the signing region.

    `client.meta.endpoint_url` ignores the SDK's endpoint rules, such as account-based endpoints. Presigning applies
    them, and sends no request.
    """
    url = URL(await client.generate_presigned_url("list_tables"))
    *_, region, _service, _terminator = url.query["X-Amz-Credential"].split("/")
    return str(url.with_query(None)), region


def get_ca_bundle(botocore_session: Any) -> str | None:
    return botocore_session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
