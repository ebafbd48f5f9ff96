"""A loopback TCP proxy that injects network faults into the connections of one client process."""

import asyncio
import socket
import threading
from contextlib import suppress
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import psutil
import uvloop

from reach.dev import kafka
from reach.dev.ports import LOOPBACK


class _ProxySocket(asyncio.Protocol):
    """One socket of a proxied connection."""

    def __init__(self, link):
        self.link, self.transport = link, None
        self.pending, self.is_closed = [], False

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        if not self.link.is_dead:
            self.pending.append(data)
            self.link.forward_pending()

    def connection_lost(self, _):
        self.is_closed = True
        self.link.forward_pending()


class _ProxiedConnection:
    def __init__(self, proxy, client_port):
        self.client_port = client_port
        self.client, self.server = _ProxySocket(self), _ProxySocket(self)
        self.is_held = self.is_dead = False
        self._proxy = proxy

    def forward_pending(self):
        if self.client.is_closed and self.server.is_closed:
            self._proxy.links.discard(self)
        if self.is_held or self.is_dead or self.server.transport is None:
            return
        for source, destination in ((self.client, self.server), (self.server, self.client)):
            if source.pending and not destination.transport.is_closing():
                destination.transport.write(b"".join(source.pending))
            source.pending.clear()
            if source.is_closed:
                destination.transport.close()


class TcpProxy:
    """Forwards `port` to `server_port`. The kernel acknowledges every byte, so TCP's own timeouts never fire."""

    def __init__(self, loop, server_port):
        self.links = set()
        self.server_port = server_port
        self._loop = loop
        self._partitioned_pids = []
        self._listener = socket.create_server((LOOPBACK, 0), backlog=1024)
        self._listener.setblocking(False)
        self.port = self._listener.getsockname()[1]
        self._accepting = asyncio.run_coroutine_threadsafe(self._accept_connections(), loop)

    def start_partition(self, pid):
        """Buffer all traffic to and from the process `pid`, on open and new connections, until `heal_partition`."""

        def hold_links():
            self._partitioned_pids.append(pid)
            for link in self._find_links(pid):
                link.is_held = True

        self._call_in_loop(hold_links)

    def heal_partition(self, pid):
        """Deliver the buffered traffic of `pid`, as TCP retransmission would."""

        def release_links():
            self._partitioned_pids.remove(pid)
            still_held = {link for other in self._partitioned_pids for link in self._find_links(other)}
            for link in self.links - still_held:
                link.is_held = False
                link.forward_pending()

        self._call_in_loop(release_links)

    def make_half_open(self, pid):
        """Silently discard all further traffic on the open connections of `pid`, and return their count."""

        def kill_links():
            links = self._find_links(pid)
            for link in links:
                link.is_dead = True
            return len(links)

        return self._call_in_loop(kill_links)

    def close(self):
        def abort_links():
            self._accepting.cancel()
            for link in list(self.links):
                for side in (link.client, link.server):
                    if side.transport:
                        side.transport.abort()

        self._call_in_loop(abort_links)

    def _call_in_loop(self, function):
        async def call():
            return function()

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result()

    def _find_links(self, pid):
        ports = set()
        with suppress(psutil.Error):
            connections = psutil.Process(pid).net_connections("tcp")
            ports = {
                connection.laddr.port
                for connection in connections
                if connection.raddr and connection.raddr.port == self.port
            }
        return [link for link in self.links if not link.client.is_closed and link.client_port in ports]

    async def _accept_connections(self):
        with self._listener:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    client, (_, port) = await self._loop.sock_accept(self._listener)
                    tasks.create_task(self._connect_to_server(client, port))

    async def _connect_to_server(self, client, port):
        link = _ProxiedConnection(self, port)
        self.links.add(link)
        link.is_held = any(link in self._find_links(pid) for pid in self._partitioned_pids)
        await self._loop.connect_accepted_socket(lambda: link.client, client)
        try:
            await self._loop.create_connection(lambda: link.server, LOOPBACK, self.server_port)
        except OSError:
            self.links.discard(link)
            link.client.transport.abort()
        else:
            link.forward_pending()


class ProxyNetwork:
    """Proxies that share one thread."""

    def __init__(self):
        self.proxies = {}
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        for proxy in self.proxies.values():
            proxy.close()
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0.1), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def add_proxy(self, name, server_port):
        self.proxies[name] = TcpProxy(self._loop, server_port)
        return self.proxies[name]


def build_proxied_settings(network, build_settings, node, cluster):
    """Return broker settings that route clients, brokers and controllers to `node` through its proxies."""
    if not network.proxies:
        for peer in cluster:
            network.add_proxy(peer.name, peer.port)
            network.add_proxy(f"{peer.name}-controller", peer.controller_port)
    peers = [replace(peer, controller_port=network.proxies[f"{peer.name}-controller"].port) for peer in cluster]
    return build_settings(node, peers) | {
        "advertised.listeners": f"CLIENT://127.0.0.1:{network.proxies[node.name].port}"
    }


def proxy_kafka(network):
    """Return a context manager in which `Services` starts its brokers behind proxies of `network`."""
    return patch.object(kafka, "build_settings", partial(build_proxied_settings, network, kafka.build_settings))
