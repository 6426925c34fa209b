"""OpenAI's clients, which time out and send their request again."""

import openai
import pytest

from rig import media, until, words


@pytest.mark.slow
def test_retry_of_openais_client_finds_the_job_that_it_began(site, sample):
    site.gateway()
    with openai.OpenAI(base_url=f"{site.base}/v1", api_key="any", max_retries=0, timeout=3) as api:
        with pytest.raises(openai.APITimeoutError):
            api.audio.transcriptions.create(file=sample, model="asr", language="de")
        site.start("worker", log="w1", env={"SPEECHFLEET_THREADS": "1"})
        waited = api.with_options(max_retries=30, timeout=1.5).audio.transcriptions.with_raw_response
        reply = waited.create(file=sample, model="asr", language="en")
    assert words(reply.parse().text) == words(media.TEXT)
    assert reply.retries_taken > 0
    assert [job.id for job in site.fleet.jobs()][:-1] == [reply.headers["x-request-id"]]
    assert site.fleet.jobs()[0].tries == 1


def test_job_of_openais_client_is_cancelled_if_no_retry_comes(site, sample):
    site.gateway()
    with (
        openai.OpenAI(base_url=f"{site.base}/v1", api_key="any", max_retries=1, timeout=3) as api,
        pytest.raises(openai.APITimeoutError),
    ):
        api.audio.transcriptions.create(file=sample, model="asr")
    until(lambda: [job.state for job in site.fleet.jobs()] == ["cancelled"])
