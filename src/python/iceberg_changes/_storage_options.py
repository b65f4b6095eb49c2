"""`storage_options` as PyIceberg's properties."""

from collections.abc import Mapping

from ._errors import InvalidRequest

# What Polars, deltalake and s3fs call S3's settings.
_S3_NAMES = {
    "access_key_id": "s3.access-key-id",
    "key": "s3.access-key-id",
    "secret_access_key": "s3.secret-access-key",
    "secret": "s3.secret-access-key",
    "session_token": "s3.session-token",
    "profile": "s3.profile-name",
    "region": "s3.region",
    "default_region": "s3.region",
    "endpoint": "s3.endpoint",
    "endpoint_url": "s3.endpoint",
    "skip_signature": "s3.anonymous",
    "anon": "s3.anonymous",
}
_OTHER_LIBRARIES = ("aws_", "azure_", "google_", "account_", "service_account", "sas_", "client_kwargs")


def properties(storage_options: Mapping[str, object] | None) -> dict[str, str]:
    """No message quotes a value, which may be secret."""
    found = {}
    given = storage_options or {}
    for key, value in given.items():
        plain = key.lower().removeprefix("aws_")
        # Alone, `token` is a catalog's. Beside S3's keys it is theirs, and must not reach a catalog.
        if plain == "token" and (key != plain or "key" in given or "secret" in given):
            plain = "session_token"
        # The endpoint's own scheme says whether it is plain HTTP.
        if value is None or plain == "allow_http":
            continue
        # Ignoring it would read with other credentials than the caller meant.
        if plain not in _S3_NAMES and key.lower().startswith(_OTHER_LIBRARIES):
            raise InvalidRequest(
                f"storage_options has no {key!r}; use PyIceberg's names, "
                "such as 's3.endpoint', 'gcs.oauth2.token' or 'adls.account-key'"
            )
        if not isinstance(value, str | int | float):
            raise TypeError(f"storage_options[{key!r}] must be a str, number or bool, not {type(value).__name__}")
        found[_S3_NAMES.get(plain, key)] = str(value).lower() if isinstance(value, bool) else str(value)
    return found
