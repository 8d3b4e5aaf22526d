"""Creating and dropping tables, through aioboto3's client."""

from collections.abc import Generator
from contextlib import contextmanager, suppress
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from common.errors import FailedPrecondition, Unavailable
from common.retry import Backoff
from common.store.base import DeletionProtected
from common.store.dynamodb.codec import Json
from common.store.dynamodb.errors import RETRYABLE_ERROR_CODES

WAITER_CONFIG = {"Delay": 1, "MaxAttempts": 300}
ENABLE_RECOVERY_TIMEOUT_SECONDS = 120
NOT_IMPLEMENTED_ERROR_CODES = {"UnknownOperationException", "UnsupportedOperationException"}


async def create_table(client: Any, request: Json) -> None:
    name = request["TableName"]
    with _translate_errors(client, f"create the table {name}"):
        with suppress(client.exceptions.ResourceInUseException):
            await client.create_table(**request)
        await client.get_waiter("table_exists").wait(TableName=name, WaiterConfig=WAITER_CONFIG)
        if (await client.describe_table(TableName=name))["Table"]["KeySchema"] != request["KeySchema"]:
            raise FailedPrecondition(f"a table named {name} exists with other keys: choose another prefix")
        await _enable_point_in_time_recovery(client, name)


async def drop_table(client: Any, name: str) -> None:
    with _translate_errors(client, f"drop the table {name}"):
        with suppress(client.exceptions.ResourceNotFoundException):
            if (await client.describe_table(TableName=name))["Table"].get("DeletionProtectionEnabled"):
                raise DeletionProtected(name)
            await client.delete_table(TableName=name)
        await client.get_waiter("table_not_exists").wait(TableName=name, WaiterConfig=WAITER_CONFIG)


async def _enable_point_in_time_recovery(client: Any, name: str) -> None:
    backoff = Backoff(ENABLE_RECOVERY_TIMEOUT_SECONDS)
    while True:
        try:
            await client.update_continuous_backups(
                TableName=name, PointInTimeRecoverySpecification={"PointInTimeRecoveryEnabled": True}
            )
        except client.exceptions.ContinuousBackupsUnavailableException:  # expected for a new table
            await backoff.wait(f"point-in-time recovery is not yet available for {name}: run this again")
            continue
        except ClientError as error:
            # DynamoDB Local does not support backups.
            if error.response["Error"]["Code"] not in NOT_IMPLEMENTED_ERROR_CODES:
                raise
        return


@contextmanager
def _translate_errors(client: Any, action: str) -> Generator[None]:
    try:
        yield
    except ClientError as error:
        error_type = Unavailable if error.response["Error"]["Code"] in RETRYABLE_ERROR_CODES else FailedPrecondition
        raise error_type(f"cannot {action}: {error}") from error
    except BotoCoreError as error:
        raise Unavailable(f"cannot {action} at {client.meta.endpoint_url}: {error}") from error
