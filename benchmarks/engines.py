"""The command line that runs a job on each engine."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks import bucket

ROOT = Path(__file__).resolve().parent.parent
AWK_MAP, AWK_SUM = "awk -f benchmarks/jobs/words.awk", "awk -f benchmarks/jobs/sum.awk"


@dataclass(frozen=True)
class Engine:
    name: str
    command: Callable[[str, Path, Path], list[str]]
    """From a job's name, the input folder and the output folder, to arguments."""
    package: str | None = None
    """What must be installed."""
    writes_output: bool = True


def _mapmill(job: str, source: Path | str, output: Path | str) -> list[str]:
    job_file = ROOT / "benchmarks" / "jobs" / f"{job}.py"
    return [sys.executable, "-m", "mapmill", "run", str(job_file), str(source), "-o", str(output)]


def _on_s3(job: str, source: Path, output: Path) -> list[str]:
    return _mapmill(job, bucket.url_of(source), bucket.url_of(output))


def _streaming(job: str, source: Path, output: Path) -> list[str]:
    commands = ["--mapper", AWK_MAP, "--reducer", AWK_SUM]
    return [sys.executable, "-m", "mapmill", "run", *commands, str(source), "-o", str(output)]


def _mrjob(job: str, source: Path, output: Path) -> list[str]:
    runner = ["-r", "local", "--no-conf", "--no-bootstrap-mrjob", "--python-bin", sys.executable]
    script = f"benchmarks/jobs/{job}.py"
    return [sys.executable, script, *runner, "-q", str(source), "-o", str(output)]


def _peer(module: str) -> Callable[[str, Path, Path], list[str]]:
    def command(job: str, source: Path, output: Path) -> list[str]:
        return [sys.executable, "-m", f"benchmarks.peers.{module}", job, str(source), str(output)]

    return command


MAPMILL = Engine("mapmill", _mapmill, package="mapmill")
API = Engine("api", _peer("api"), package="mapmill")
FRAMES = Engine("frames", _peer("frames"), package="pandas")
OVER_HTTP = Engine("http", _peer("web"), package="mapmill")
ON_S3 = Engine("s3", _on_s3, package="boto3")
PYSPARK = Engine("pyspark", _peer("spark"), package="pyspark")
PLAIN = Engine("plain", _peer("plain"))
DUCKDB = Engine("duckdb", _peer("duck"), package="duckdb")
CLUSTER = Engine("cluster", _peer("cluster"), package="uvicorn")
RAY_DATA = Engine("ray-data", _peer("ray_data"), package="ray")
SLOW_API = Engine("slow-api", _peer("slow_api"), package="aiohttp")
BUSY = Engine("busy", _peer("busy"), package="mapmill")
TIME_LEFT = Engine("time-left", _peer("time_left"), package="mapmill")
FLOOR = Engine("floor", _peer("floor"), writes_output=False)

DASK = Engine("dask", _peer("dask_bag"), package="dask")
MRJOB = Engine("mrjob", _mrjob, package="mrjob")
STREAMING = Engine("streaming", _streaming, package="mapmill")
TUNED = Engine("tuned", _peer("tuned"), package="orjson")
POLARS = Engine("polars", _peer("polars_udf"), package="polars")
DATATROVE = Engine("datatrove", _peer("trove"), package="datatrove")
PIPELINE = Engine("pipeline", _peer("pipeline"))
ARROW_HIVE = Engine("arrow-hive", _peer("hive"), package="pyarrow")
EMBED_POOL = Engine("embed-pool", _peer("embed_pool"), package="onnxruntime")
EMBED_RAY = Engine("embed-ray", _peer("embed_ray"), package="ray")

ENGINES = {each.name: each for each in list(globals().values()) if isinstance(each, Engine)}
