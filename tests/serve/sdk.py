"""The real SDKs. They go through no proxy and retry nothing, so that no error is hidden."""

import anthropic
import openai


def sdk_client(url, key="none"):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=http)


def anthropic_client(url, key="none"):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, http_client=http)
