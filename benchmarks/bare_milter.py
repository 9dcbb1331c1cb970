"""Apart from the other bare servers, whose memory must not include our package."""

import asyncio
import socket

from accfilter.protocols.milter import codec


class Answering(asyncio.Protocol):
    """A milter that accepts everything, in as many round trips as accfilter takes for ham."""

    _UNSENT = (codec.DATA, codec.END_OF_HEADERS, codec.UNKNOWN)
    _UNANSWERED = (codec.HELO, codec.RCPT, codec.HEADER, codec.BODY)
    _FLAGS = sum(map(codec.NOT_SENT.get, _UNSENT)) + sum(map(codec.NOT_ANSWERED.get, _UNANSWERED))
    _TERMS = codec.options(
        codec.Options(codec.VERSION, codec.MAY_CHOOSE_MACROS, _FLAGS),
        dict.fromkeys(codec.MACRO_STAGES, "{none}"),
    )

    def connection_made(self, transport):
        self._transport, self._decoder = transport, codec.Decoder()

    def data_received(self, data):
        for command, _ in self._decoder.packets(data):
            if command == codec.OPTIONS:
                self._transport.write(self._TERMS)
            elif command in (codec.CONNECT, codec.MAIL, codec.END):
                self._transport.write(codec.packet(codec.CONTINUE))
            elif command == codec.RCPT:  # Or Postfix would wait 40 ms for TCP's acknowledgement.
                connection = self._transport.get_extra_info("socket")
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
