"""The trace's reader, on made-up files."""

import random

import pytest
from click.testing import CliRunner

from benchmarks.trace import main
from benchmarks.trace_files import NODE_LIST, TraceNode, TracePod, draw, read_nodes, read_pods

NODES = "sn,cpu_milli,memory_mib,gpu,model\nsmall,7000,9000,2,X1\nlarge,50000,70000,8,X2\n"
HEADER = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\n"
PODS = HEADER + "share,1500,100,1,125,\npair,3000,0,2,1000,X1|X2\nplain,700,300,0,0,\n"
POD_LIST = "openb_pod_list_default.csv"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / NODE_LIST).write_text(NODES)
    (tmp_path / POD_LIST).write_text(PODS)
    return tmp_path


@pytest.mark.parametrize("text", [PODS, "\ufeff" + PODS.replace("\n", "\r\n\r\n").replace(",", " , ")])
def test_the_lists_are_read_by_column_name(folder, text):
    (folder / POD_LIST).write_bytes(text.encode())
    assert read_nodes(folder) == [TraceNode(7000, 9000, 2, "X1"), TraceNode(50000, 70000, 8, "X2")]
    assert read_pods(folder, "default") == [
        TracePod(1500, 100, 1, 125),
        TracePod(3000, 0, 2, 1000, ("X1", "X2")),
        TracePod(700, 300, 0, 0),
    ]


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        (NODE_LIST, None, "(No such file or directory): download it from https://github.com/alibaba"),
        (NODE_LIST, b"", "has no rows"),
        (NODE_LIST, NODES.encode("utf-16"), "is not CSV in UTF-8"),
        (NODE_LIST, NODES.replace(",", ";").encode(), "must name the column cpu_milli once"),
        (NODE_LIST, NODES.replace(",8,", ",0,").encode(), "line 3: gpu is '0', and must be a whole number"),
        (POD_LIST, (PODS + "cut,10").encode(), "line 5: it has 2 values, and the file has 6 columns"),
        (POD_LIST, PODS.replace("1500", "1.5").encode(), "line 2: cpu_milli is '1.5'"),
        (POD_LIST, PODS.replace("125", "0").encode(), "gpu_milli is '0', and must be a whole number from 1"),
        (POD_LIST, (HEADER + "plain,1,1,0,0,").encode(), "asks for a GPU"),
        (POD_LIST, PODS.encode(), "the trace has only 2 nodes"),
    ],
)
def test_a_missing_or_malformed_file_is_named_with_its_fault(folder, name, content, says):
    (folder / name).unlink()
    if content is not None:
        (folder / name).write_bytes(content)
    result = CliRunner().invoke(main, [str(folder)])
    assert result.exit_code == 1
    assert says in result.stderr


@pytest.mark.parametrize("gpus", [1, 40])
def test_each_pod_comes_once_before_any_comes_again_and_the_last_one_passes_130_percent(gpus):
    pods = [TracePod(number, 1, number % 2, number % 2 * 500) for number in range(20)]
    drawn = draw(pods, gpus, random.Random(1))
    assert len(set(drawn[:20])) == min(20, len(drawn))
    assert sum(pod.demand for pod in drawn[:-1]) < 1300 * gpus <= sum(pod.demand for pod in drawn)
    assert drawn == draw(pods, gpus, random.Random(1)) != draw(pods, gpus, random.Random(2))
