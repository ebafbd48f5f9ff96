"""URLs of the payloads that are too large for a Kafka record."""

from reach.protocol.keys import ROOT, Keyring, sign_url


def build_payload_url(hub_url: str, keyring: Keyring, blob_id: str, agent: str, key_id: str) -> str:
    """Return the URL of `blob_id`, signed with the key `key_id` of `agent` if `keyring` can derive that key."""
    url = f"{hub_url.rstrip('/')}/v1/payloads/{blob_id}"
    if keyring.has_secret_for(key_id) and not key_id.endswith(ROOT):
        return sign_url(keyring.get_key("agent", agent, key_id), url)
    return url
