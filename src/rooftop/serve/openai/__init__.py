"""OpenAI's protocols: each reads a body into a job, and writes the job's reply."""
