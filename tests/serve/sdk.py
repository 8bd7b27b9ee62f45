import openai


def sdk_client(url, key="none"):
    """It goes through no proxy and retries nothing, so that no error is hidden."""
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=http)
