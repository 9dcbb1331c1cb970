"""What the daemon asks of the kernel: how long clients have waited, and prompt acknowledgements."""

import asyncio
import socket
import time

from accfilter.daemon.listeners import longest_wait
from accfilter.protocols.adapter import ProtocolAdapter
from accfilter.protocols.milter import codec
from accfilter.protocols.milter.dialogue import MilterDialogue
from accfilter.protocols.replay import OFFER
from accfilter.protocols.service import Service
from tests.dialogue import engine_with


def queue_up(stack, listener, count):
    stack.enter_context(listener).setblocking(False)
    for _ in range(count):
        stack.enter_context(socket.socket(listener.family)).connect(listener.getsockname())


def test_the_wait_is_that_of_the_first_client_in_the_queue(stack):
    listener, admitted = socket.create_server(("127.0.0.1", 0)), []
    queue_up(stack, listener, 2)
    time.sleep(0.1)
    waits = [
        longest_wait(listener, lambda connection: admitted.append(stack.enter_context(connection)))
        for _ in range(3)
    ]
    assert [wait > 0.05 for wait in waits] == [True, True, False]
    assert len(admitted) == 2


def test_a_unix_sockets_queue_is_emptied_into_the_loop(stack, tmp_path):
    listener, admitted = socket.create_server(str(tmp_path / "s"), family=socket.AF_UNIX), []
    queue_up(stack, listener, 5)
    assert (
        longest_wait(listener, lambda connection: admitted.append(stack.enter_context(connection)))
        == 0
    )
    assert len(admitted) == 5


def test_a_packet_that_gets_no_answer_is_acknowledged_at_once(stack, model):
    """Postfix sends DATA's macros alone, and then holds the message back until they are."""
    listener, service = socket.create_server(("127.0.0.1", 0)), Service(engine_with(model))
    queue_up(stack, listener, 1)

    async def is_quick_after(packet):
        connection, shell = listener.accept()[0], ProtocolAdapter(service, MilterDialogue(service))
        transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
            lambda: shell, connection
        )
        shell.data_received(OFFER)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)
        shell.data_received(packet)
        is_quick = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK)
        transport.close()
        return is_quick

    assert asyncio.run(is_quick_after(codec.packet(codec.MACROS, b"T")))
