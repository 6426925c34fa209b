import socket
from multiprocessing.connection import Connection

import numpy as np
import pytest

from speechfleet.worker.jobs.channel import ProcessChannel, SharedMemory, new_memory


@pytest.fixture(params=["linux", "darwin"])
def ends(request, monkeypatch):
    """The sending channel, the packets that reach the device process, and its view of the shared memory."""
    with monkeypatch.context() as patch:
        patch.setattr("sys.platform", request.param)
        patch.delattr("os.memfd_create", raising=False)  # As in conda's Python.
        file = new_memory()
    with file:
        theirs, ours = SharedMemory(file.fileno()), SharedMemory(file.fileno())
    one, other = socket.socketpair()
    with one.dup() as hang_up:
        sender = ProcessChannel(Connection(one.detach()), theirs, writes_memory=True)
        packets = ProcessChannel(Connection(other.detach()), ours, writes_memory=False).packets()
        yield sender, packets, ours
        hang_up.shutdown(socket.SHUT_RDWR)
    assert (list(packets), list(sender.packets())) == ([], [])


def pass_on(ends, message):
    sender, packets, _ = ends
    sender.send(message)
    return next(packets).pop()


def is_shared(array, memory):
    return memory.address <= array.ctypes.data < memory.address + memory.size


def test_large_arrays_cross_in_shared_memory_and_all_else_in_the_packet(ends):
    large, small = np.arange(50_000, dtype=np.float32), np.arange(5)
    text, *arrays = pass_on(ends, ("é", large, small, large[::2]))
    assert (text, [is_shared(each, ends[2]) for each in arrays]) == ("é", [True, False, False])
    assert [each.tolist() for each in arrays] == [large.tolist(), small.tolist(), large[::2].tolist()]


def test_arrays_that_shared_memory_has_no_room_for_keep_their_order_and_stay_writable(ends, monkeypatch):
    writes = iter([None, SharedMemory.write, None])
    monkeypatch.setattr(SharedMemory, "write", lambda *given: (write := next(writes)) and write(*given))
    sent = [np.arange(size, dtype=np.float32) for size in (50_000, 60_000, 70_000)]
    arrays = pass_on(ends, sent)
    assert [is_shared(each, ends[2]) for each in arrays] == [False, True, False]
    assert all(map(np.array_equal, arrays, sent))
    assert all(each.flags.writeable for each in arrays)


def test_packet_waits_for_more_messages_while_they_are_expected(ends, monkeypatch):
    sender, packets, _ = ends
    monkeypatch.setattr("speechfleet.worker.jobs.channel._LINGER_SECONDS", 60)
    assert pass_on(ends, "alone") == "alone"
    sender.is_quiet.clear()
    sender.send("early")
    sender.send("late")
    sender.is_quiet.set()
    assert next(packets) == ["early", "late"]


def test_memory_is_used_again_only_once_no_view_of_it_is_left(ends):
    def send(value):
        return pass_on(ends, np.full(ends[2].size // 10, value, np.float32))

    views = [send(value)[5:][:3] for value in range(4)]
    assert [is_shared(each, ends[2]) for each in views] == [True, True, False, False]
    del views[0]
    views.append(send(9))
    assert ([each[0] for each in views], is_shared(views[-1], ends[2])) == ([1, 2, 3, 9], True)
