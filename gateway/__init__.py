"""The fleet over HTTP, WebSocket and Wyoming, built on the client. The gateway keeps no state of its own.

`app.py` lists the routers and says how to add a route. `native/`, `openai/`, `deepgram/`, `asr/` and `wyoming/` each
translate one protocol and never import one another. What they share is at this level, or for live audio in `live/`.
"""
