"""`millpond serve`: starts the service, keeps it up until a signal comes, and stops it."""

import logging
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

import httpx
from huggingface_hub import get_token

from millpond_platform.common.errors import ClusterError, InputError, ServiceError
from millpond_platform.common.progress import Observer
from millpond_platform.grading import judges
from millpond_platform.pricing.cluster_file import read_cluster_file
from millpond_platform.scheduler.service import Service
from millpond_platform.store.database import Database
from millpond_platform.store.keys import Caller, create_key, list_keys
from millpond_platform.store.lease import only_service
from millpond_platform.system.settings import ServiceSettings
from millpond_serve.launch.head import Head, private_head
from millpond_train.cluster.watchdog import Signals

_SECONDS_TO_BE_READY = 120
_OPERATOR = Caller("default", "default", is_operator=True)


class Listening(NamedTuple):
    url: str
    dashboard: str | None  # of a Ray that the service has started
    token_file: Path


def serve_until_signalled(
    service: Service,
    host: str,
    port: int,
    ray_address: str | None,
    observer: Observer,
    on_ready: Callable[[Listening], None],
) -> None:
    settings = service.settings
    _check_can_start(settings, host, port)
    _check_cluster_file(settings.cluster, ray_address)
    token_file = settings.home / "ray-token"
    reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = str(httpx.URL(scheme="http", host=reachable, port=port))
    with ExitStack() as stack:
        stack.enter_context(only_service(settings.home))
        signals = stack.enter_context(Signals())
        observer.note(f"Millpond is starting, and will say when it answers at {url}.")
        observer.status("Starting Ray" if ray_address is None else "Joining Ray")
        own_ray = private_head(token_file, settings.cluster)
        head = stack.enter_context(own_ray) if ray_address is None else None
        if signals.count:
            return
        observer.status("Starting the service")
        stack.enter_context(_deployed(settings, host, port, head, ray_address, signals, observer))
        _wait_until_ready(url, signals)
        if not signals.count:
            on_ready(Listening(url, head.dashboard if head else None, token_file))
        while not signals.count:
            if head and head.process.poll() is not None:
                raise _ended(head)
            time.sleep(0.2)
        observer.status("Stopping")


@contextmanager
def _deployed(
    settings: ServiceSettings,
    host: str,
    port: int,
    head: Head | None,
    ray_address: str | None,
    signals: Signals,
    observer: Observer,
) -> Iterator[None]:
    import ray
    from ray import serve

    from millpond_serve.app import NAME, application
    from millpond_serve.proxy import IN_THE_PROXY

    # Our own Ray has a home of its own, and what it runs needs the user's.
    environment = {"HOME": str(Path.home())} if head else _hub_token_by_file(settings.home)
    environment |= judges.variables_for_service(settings.home / "judge-keys", inherits=bool(head))
    # Despite its name, this counts attempts to connect. Each takes 40 s, and Ray would make 20.
    os.environ.setdefault("RAY_gcs_server_port_wait_time_s", "1")
    try:
        with chdir("/"):  # Ray puts the working directory on the import path of all that it runs
            ray.init(
                head.address if head else ray_address,
                logging_level=logging.ERROR,
                log_to_driver=False,
                runtime_env={"env_vars": environment | IN_THE_PROXY},
            )
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise _cannot_join(error, head, ray_address) from None
    signals.install()  # Ray has put its own handler on SIGTERM
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    try:
        _check_gpus(settings)
    except InputError:
        ray.shutdown()
        raise
    try:
        serve.start(proxy_location="HeadOnly", http_options={"host": host, "port": port})
        try:
            serve.run(application(settings, environment), name=NAME)
        except RuntimeError as error:
            deployments = serve.status().applications[NAME].deployments.values()
            causes = "\n".join(one.message for one in deployments if one.message)
            raise ServiceError(f"The service did not start: {error}\n{causes}") from None
        signals.install()
        yield
    finally:
        if head is None or head.process.poll() is None:
            serve.delete(NAME)
            if head:
                _save_running_jobs(head, signals, observer)
        ray.shutdown()


def _cannot_join(error: Exception, head: Head | None, ray_address: str | None) -> Exception:
    cause = str(error).partition("\n")[0] or type(error).__name__
    if head is None:
        return InputError(
            f"Cannot join Ray at {ray_address} ({cause}). On the head node, "
            "give --ray-address auto or HOST:PORT, with RAY_AUTH_TOKEN set."
        )
    if head.process.poll() is not None:
        return _ended(head)
    return ServiceError(
        f"The service's own Ray runs, but cannot be joined ({cause}). "
        f"Start the service again. {head.log_tail()}"
    )


def _ended(head: Head) -> ServiceError:
    return ServiceError(
        f"Ray has ended. Start the service again: its jobs will resume. {head.log_tail()}"
    )


def _check_gpus(settings: ServiceSettings) -> None:
    import ray

    from millpond_train.cluster.inventory import InventoryReader

    resources = (node["Resources"].keys() for node in ray.nodes())
    head_has_a_gpu = any({"node:__internal_head__", "GPU"} <= names for names in resources)
    if settings.chat_gpu and not head_has_a_gpu:  # or chat would wait for ever
        raise InputError(
            "MILLPOND_CHAT_GPU is set, but Ray's head node, where chat runs, has no GPU. Unset it."
        )
    InventoryReader(settings).require_a_usable_gpu()


def _hub_token_by_file(home: Path) -> dict[str, str]:
    """Passes the Hub token in a file, since the dashboard of a joined Ray shows variables."""
    file = home / "hub-token"
    file.unlink(missing_ok=True)
    if not (token := get_token()):
        return {}
    file.touch(0o600)
    file.write_text(token)
    return {"HF_TOKEN_PATH": str(file)}


def _check_cluster_file(path: Path | None, ray_address: str | None) -> None:
    if path is None:
        return
    file = read_cluster_file(path)
    if ray_address is not None:
        from millpond_train.cluster.autoscaler_internals import validate_as_ray_does

        validate_as_ray_does(file, path)
    elif file.is_kubernetes:
        raise ClusterError(
            f"{path} is a RayCluster, whose Ray is started by KubeRay. Apply it with kubectl, and "
            "its head pod runs the service. In that pod, give --ray-address auto."
        )
    elif not file.is_simulated:
        raise ClusterError(
            f"{path} rents machines, so its Ray is started by `ray up {path}`. On the head of that "
            "cluster, add --ray-address auto. examples/simulated-cluster.yaml needs no cloud."
        )


def _save_running_jobs(head: Head, signals: Signals, observer: Observer) -> None:
    from ray.job_submission import JobSubmissionClient

    from millpond_serve.reconciler.ray_cluster import SECONDS_TO_END

    client = JobSubmissionClient(head.dashboard)

    def running() -> list[str]:
        jobs = client.list_jobs()
        return [
            job.submission_id for job in jobs if job.submission_id and not job.status.is_terminal()
        ]

    if names := running():
        observer.note("Saving any running jobs for the next start. Ctrl-C again stops at once.")
    for name in names:
        client.stop_job(name)
    deadline = time.monotonic() + SECONDS_TO_END
    while running() and signals.count < 2 and time.monotonic() < deadline:
        time.sleep(0.5)


def _check_can_start(settings: ServiceSettings, host: str, port: int) -> None:
    for name, folder in settings.local_models.items():
        if not (folder / "config.json").exists():
            raise InputError(f"The local model {name} has no {folder}/config.json. Check the path.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        message = f"Cannot listen on {host}, port {port}: {cause}. Change --host or --port."
        raise InputError(message) from None


def _wait_until_ready(url: str, signals: Signals) -> None:
    deadline = time.monotonic() + _SECONDS_TO_BE_READY
    while not signals.count:
        with suppress(httpx.TransportError):
            if httpx.get(f"{url}/healthz", trust_env=False).is_success:
                return
        if time.monotonic() > deadline:
            raise ServiceError(
                f"{url}/healthz did not answer in {_SECONDS_TO_BE_READY} seconds. If the cluster "
                "already runs Ray Serve, give --port the port that it listens on."
            )
        time.sleep(0.2)


def first_key(database: Database, output: IO[str], *, as_json: bool) -> str | None:
    """Creates the first API key if there is none, unless the output would end up in a log."""
    is_read_once = output.isatty() or (as_json and not _is_the_journal(output))
    return create_key(database, _OPERATOR)[0] if is_read_once and not list_keys(database) else None


def _is_the_journal(output: IO[str]) -> bool:
    stream = os.fstat(output.fileno())
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"
