"""Workers on one machine are closed to other machines, and send nothing to a proxy."""

import json
import shutil
import sys

from absl.testing import absltest, parameterized

from tests import helpers
from tests.distribute.programs import network
from weightbook._base import ports

_UNSHARE = "unshare", "--map-root-user", "--net"


class NetworkTest(parameterized.TestCase):
    @parameterized.parameters(
        ("launch", "own", "root"),
        ("horovodrun", "horovod", "root"),
        ("TF_CONFIG", "init", "root"),
        ("launch", "init", "user"),
    )
    def test_another_namespace_reaches_no_worker(self, way, join, user):
        has_tools = all(map(shutil.which, ("unshare", "nsenter", "setpriv", "ip")))
        pair = "ip", "link", "add", "type", "veth"
        if not has_tools or helpers.run(*_UNSHARE, *pair, check=False).returncode:
            self.skipTest("It needs network namespaces, and the ip command.")
        program = sys.executable, "-m", network.__name__, helpers.temp_dir(self), way, join, user
        seen = json.loads(helpers.run(*_UNSHARE, *program).stdout)
        self.assertGreater(len(seen["tried"]), 1)
        self.assertEqual(seen["reached"], [3128])
        self.assertEqual(seen["callers"], [network.OTHER])

    def test_the_users_own_exceptions_from_the_proxy_are_kept(self):
        self.assertEqual(
            ports.without_proxy(["a", "b"], {"no_proxy": "b,.site"}), {"no_grpc_proxy": "a,b,.site"}
        )


if __name__ == "__main__":
    absltest.main()
