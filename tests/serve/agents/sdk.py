import anthropic


def anthropic_client(url, key="none"):
    """It goes through no proxy and retries nothing, so that no error is hidden."""
    http = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, http_client=http)
