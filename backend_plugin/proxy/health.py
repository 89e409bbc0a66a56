"""Health checks, which take a dead or frozen instance out of use until it recovers."""

import asyncio
import time

import aiohttp
import msgspec
from prometheus_client.parser import text_string_to_metric_families
from yarl import URL

from backend_plugin.proxy.answer import read_body
from backend_plugin.proxy.instances import Instance, describe
from backend_plugin.proxy.options import ProxyOptions
from backend_plugin.transfer.channel import Address, TransferError, connect
from backend_plugin.transfer.hosts import bare_host
from backend_plugin.transfer.tickets import PORT_METRIC

# A busy server may miss a check or two.
CHECKS_TO_DROP = 3
# vLLM's /metrics has about 60 KB.
MAX_PAGE_BYTES = 16 * 2**20
_EVERY_INTERFACE = ("", "0.0.0.0", "::")


class _UnusableError(Exception):
    pass


async def greet(control: Address, token: str, timeout: float) -> None:
    """Opens and closes a control connection, or raises TransferError.

    This reaches the engine core's process, whereas /health reaches only the API server's.
    """
    async with connect(control, token, timeout):
        pass


class HealthChecks:
    def __init__(self, session: aiohttp.ClientSession, options: ProxyOptions, token: str) -> None:
        self._session, self._options, self._token = session, options, token

    async def watch(self, instance: Instance) -> None:
        while True:
            await asyncio.sleep(self._options.health_interval)
            await self.check(instance)

    async def check(self, instance: Instance) -> None:
        began = time.monotonic()
        try:
            await self._examine(instance)
        except Exception as error:  # whatever answers at the URL, the checks must go on
            instance.failed_checks += 1
            given_up = instance.failed_checks >= CHECKS_TO_DROP
            if given_up or not instance.live:
                instance.drop(describe(error))
            if given_up:
                # Only stalled requests are ended. A server that is shutting down fails its checks,
                # but may still finish the streams that it is sending.
                instance.end_waits(begun_before=began - self._options.health_interval)
        else:
            instance.failed_checks = 0

    async def _examine(self, instance: Instance) -> None:
        await self._get(instance, "/health")
        returning = not instance.live  # it may have restarted with another kv_port
        if returning:
            control = _control_address(instance, await self._get(instance, "/metrics"))
        else:
            control = instance.control
        try:
            await greet(control, self._token, self._options.health_timeout)
        except TransferError as error:
            raise _UnusableError(f"at its VLLM_HOST_IP and kv_port, {error}") from None
        if returning:
            instance.admit(control)

    async def _get(self, instance: Instance, path: str) -> str:
        seconds = self._options.health_timeout
        try:
            async with (
                asyncio.timeout(seconds),
                self._session.get(instance.url + path, allow_redirects=False) as response,
            ):
                if response.status != 200:
                    raise _UnusableError(f"{path} answered with status {response.status}")
                page = await read_body(response, instance, MAX_PAGE_BYTES)
                return page.decode(errors="replace")
        except TimeoutError:
            raise _UnusableError(f"{path} did not answer in {seconds:g} s") from None


def _control_address(instance: Instance, metrics: str) -> Address:
    lines = "\n".join(line for line in metrics.splitlines() if line.startswith(PORT_METRIC))
    try:
        gauges = {
            (sample.labels.get("role"), bare_host(sample.labels.get("host", "")), sample.value)
            for family in text_string_to_metric_families(lines)
            for sample in family.samples
            if sample.name == PORT_METRIC
        }
    except (ValueError, IndexError) as error:
        raise _UnusableError(f"its {PORT_METRIC} cannot be read: {error!s:.200}") from None
    if not gauges:
        raise _UnusableError(
            f"its /metrics has no {PORT_METRIC}. Start it with MooncakeLayerwiseConnector in "
            "--kv-transfer-config, and without --disable-log-stats."
        )
    if len(gauges) > 1:
        raise _UnusableError(f"it has {len(gauges)} engines. Give each a server of its own.")
    role, host, port = gauges.pop()
    if role != instance.role:
        raise _UnusableError(
            f"its kv_role is {role}, not {instance.role}. Check --prefill and --decode."
        )
    if host in _EVERY_INTERFACE:
        host = URL(instance.url).raw_host or ""
    try:
        return msgspec.convert({"host": host, "port": port}, Address, strict=False)
    except msgspec.ValidationError as error:
        raise _UnusableError(f"its {PORT_METRIC} is not an address: {error}") from None
