import os
import pickle
import struct

from kombu.asynchronous import Hub

from speechfleet.worker.parent.replies import ResumingResultHandler


def test_reply_that_is_partly_read_when_the_loop_is_reset_arrives_whole():
    source, sink = os.pipe()
    os.set_blocking(source, False)
    handler = ResumingResultHandler(*[None] * 9, fileno_to_outq={source: "child"}, on_process_alive=None)
    replies = []
    handler.on_state_change = replies.append
    first, second = (struct.pack("!i", len(each)) + each for each in map(pickle.dumps, ("first", "second")))
    hub = Hub()
    for written in (first[:4], first[4:9], first[9:], second):
        hub.reset()
        handler.register_with_event_loop(hub)
        os.write(sink, written)
        handler.handle_event(source)
    hub.close()
    os.close(source)
    os.close(sink)
    assert replies == ["first", "second"]
