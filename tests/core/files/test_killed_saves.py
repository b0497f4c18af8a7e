"""A process that is killed while it saves leaves the old file or the new one, byte for byte.

Set TDINTEROP_KILLS, the number of kills for each way to save, for a longer run.
"""

import json
import os
import re
import subprocess
import sys

import killing
import pytest

KILLS = int(os.environ.get("TDINTEROP_KILLS", "24"))
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks after importing torch")


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    command = [sys.executable, killing.__file__, tmp_path_factory.mktemp("kills"), str(KILLS)]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=120 + 3 * KILLS)
    return json.loads(done.stdout)


@pytest.mark.parametrize("writer", killing.WRITERS)
def test_the_file_is_the_old_one_or_the_new_one(report, writer):
    found = report[writer]["found"]
    assert {"old", "new"} <= found.keys() <= {"old", "new", "absent"}
    assert sum(found.values()) == KILLS


@pytest.mark.parametrize("writer", killing.WRITERS)
def test_only_hidden_temporary_files_are_left_behind(report, writer):
    pattern = r"\.tdinterop-\w+(\.tmp|/)" if writer == "save_batches" else r"\.tdinterop-\w+\.tmp"
    left = report[writer]["left"]
    assert left
    assert [name for name in left if not re.fullmatch(pattern, name)] == []
