"""A link to a server on loopback that stalls once, in the middle of a long request."""

import socket
import threading
from contextlib import contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer
from types import SimpleNamespace
from urllib.parse import urlsplit


def _chunks(source):
    with suppress(OSError):
        while chunk := source.recv(2**14):
            yield chunk


def _pass_on(source, target):
    with suppress(OSError):
        for chunk in _chunks(source):
            target.sendall(chunk)
        target.shutdown(socket.SHUT_WR)


@contextmanager
def relay(url, stall_after):
    """`stalled` is set at that many bytes. `cut()` ends that request, and waits for the server."""
    stalled, released, settled = (threading.Event() for _ in range(3))

    class Handler(BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as server:
                answer = threading.Thread(target=_pass_on, args=(server, self.request))
                answer.start()
                sent, is_cut = 0, False
                with suppress(OSError):
                    for chunk in _chunks(self.request):
                        server.sendall(chunk)
                        sent += len(chunk)
                        if is_cut := sent > stall_after and not stalled.is_set():
                            stalled.set()
                            released.wait()
                            break
                    server.shutdown(socket.SHUT_WR)
                answer.join()
                if is_cut:
                    settled.set()

    def cut():
        released.set()
        assert settled.wait(30), "the server never gave up on the cut request"

    with ThreadingTCPServer(("127.0.0.1", 0), Handler) as listener:
        listener.daemon_threads = True
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        try:
            address = f"http://127.0.0.1:{listener.server_address[1]}/"
            yield SimpleNamespace(url=address, stalled=stalled, cut=cut)
        finally:
            released.set()
            listener.shutdown()
