"""The API of whisper-asr-webservice, which Bazarr and other self-hosted apps call."""
