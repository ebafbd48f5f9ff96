"""A platform on secured servers, and a raw Kafka client that has only a key and the CA certificate."""

import asyncio
import hmac
import ssl
from contextlib import contextmanager

from aiokafka.conn import create_conn
from aiokafka.errors import GroupAuthorizationFailedError, TopicAuthorizationFailedError, for_code
from aiokafka.protocol.coordination import FindCoordinatorRequest
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.record.default_records import DefaultRecordBatchBuilder

from reach_agent import ReachClient
from support.platform import PlatformHarness


class SecuredPlatform(PlatformHarness):
    @property
    def client_settings(self):
        """The settings that a client needs in addition to its key and the addresses."""
        return {"environment": self.env["REACH_ENVIRONMENT"], "kafka_scram": True, "ca_file": self.env["REACH_CA_FILE"]}

    def create_client(self, key=None, transport="kafka", client_class=ReachClient, **settings):
        address = self.url if transport == "http" else f"kafka://{self.env['REACH_KAFKA']}"
        return client_class(address, key=key or self.env["SHOP_AGENT_KEY"], **{**self.client_settings, **settings})

    def create_principal(self, kind, name):
        return self.call_api("POST", "/v1/principals", {"kind": kind, "name": name})["key"]

    def derive_kafka_login(self, key):
        """Return the (user, password) of `key`, derived as docs/security.md specifies and without Reach code."""
        user = self.topics.prefix + ".".join(key.split(".")[1:4])
        return user, hmac.new(key.encode(), b"kafka password", "sha256").hexdigest()

    @contextmanager
    def open_kafka_connection(self, key):
        host, port = self.env["REACH_KAFKA"].split(":")
        user, password = self.derive_kafka_login(key)
        tls = {
            "security_protocol": "SASL_SSL",
            "ssl_context": ssl.create_default_context(cafile=self.client_settings["ca_file"]),
        }
        login = {"sasl_mechanism": "SCRAM-SHA-512", "sasl_plain_username": user, "sasl_plain_password": password}

        async def close_connection():
            await connection.close()

        with asyncio.Runner() as runner:
            connection = runner.run(create_conn(host, int(port), **tls, **login))
            try:
                yield RawKafkaConnection(runner, connection)
            finally:
                runner.run(close_connection())


class RawKafkaConnection:
    """One open connection to the broker. A client library would hide error codes behind retries and caches."""

    def __init__(self, runner, connection):
        self._runner, self._connection = runner, connection

    def _send_request(self, request):
        async def send():
            return await self._connection.send(request)

        return self._runner.run(send())

    def _is_allowed(self, code):
        assert code in (0, TopicAuthorizationFailedError.errno, GroupAuthorizationFailedError.errno), for_code(code)
        return code == 0

    def can_write(self, topic):
        batch = DefaultRecordBatchBuilder(2, 0, 0, -1, -1, -1, 1024)
        batch.append(0, None, b"key", b"{}", [])
        [(_, [partition])] = self._send_request(
            ProduceRequest(None, -1, 30_000, [(topic, [(0, bytes(batch.build()))])])
        ).topics
        return self._is_allowed(partition[1])

    def can_read(self, topic):
        [(_, [partition])] = self._send_request(FetchRequest(0, 0, 1024, 0, [(topic, [(0, 0, 1024)])])).topics
        return self._is_allowed(partition[1])

    def can_use_group(self, group):
        return self._is_allowed(self._send_request(FindCoordinatorRequest(group, 0)).error_code)

    def list_topics(self):
        return {name for _, name, *_ in self._send_request(MetadataRequest()).topics}
