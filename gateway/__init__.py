"""HTTP and WebSocket, on top of the client. It holds no state and no model. Only its routes are public."""
