"""The watermark: a counter in PostgreSQL and Kafka that reveals lost commits.

It is incremented every second while the ledger is in use, and each value is published only after its commit. So
PostgreSQL's value is lower than Kafka's only if commits were lost, and a loss of more than two seconds is detected.
"""

import asyncio

from aiokafka.errors import KafkaError

from reach.kafka.offset_ranges import read_last_records
from reach.protocol.errors import NotFound, Unavailable
from reach.protocol.messages import SIGNATURE, Message, MessageSigner
from reach.settings import Settings
from reach.storage.database import Connection

READ_TIMEOUT_S = 10
# For each partition. The last record alone may be forged, or signed with a secret that this process lacks.
TAIL_RECORD_COUNT = 100
# Whatever the number of processes, at most once a second; once a minute while no entry is open or recently closed.
INCREMENT = """
    update ledger_mark set mark = mark + 1, raised_at = now()
    where mark >= %s and abs(extract(epoch from now() - raised_at)) > case
        when (select max(closed_at) from ledger) > extract(epoch from now()) - 30 then 0.9 else 60 end
    returning mark
"""
CATCH_UP = "update ledger_mark set mark = greatest(mark, %s)"


def build_message(signer: MessageSigner, watermark: int) -> Message:
    return signer.sign_event(b"reach.mark", signer.topics.marks, "mark", b"%d" % watermark)


async def read_from_postgres(connection: Connection) -> int:
    [(watermark,)] = await (await connection.execute("select mark from ledger_mark")).fetchall()
    return int(watermark)


async def read_from_kafka(settings: Settings) -> int:
    """Return the highest authentic watermark in Kafka, or 0. Raise Unavailable if Kafka does not deliver it.

    Call this before `read_from_postgres`, because the value can increase between the two reads.
    """
    keyring, name = settings.build_signer().keyring, settings.topics.marks
    try:
        async with asyncio.timeout(READ_TIMEOUT_S):
            records = await read_last_records(settings, name, TAIL_RECORD_COUNT)
    except NotFound as error:
        raise Unavailable(str(error)) from error
    except (KafkaError, OSError) as error:
        raise Unavailable(f"Kafka did not deliver {name}: {error!r}") from error
    return max(
        (
            int(record.value)
            for record in records
            if keyring.is_signed_by_platform(name, record.value or b"", dict(record.headers).get(SIGNATURE))
        ),
        default=0,
    )
