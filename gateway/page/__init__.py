"""The web page, which uses only the gateway's public routes."""
