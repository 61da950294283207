"""How `init` tells whether two replicas have the same GPU."""

import socket

from absl.testing import absltest

from tests import helpers
from tests.kernels import support

support.skip_on_old_tensorflow()

from tests.kernels import stand_in  # noqa: E402

_PRINT = "from weightbook.distribute._cluster import nccl; print(*nccl.own_gpus(), sep='\\n')"


class NcclTest(absltest.TestCase):
    def test_a_card_is_known_by_its_slot_and_not_by_its_number(self):
        # Slurm gives every task's card this number. The stand-in driver does not read it.
        env = stand_in.environment(helpers.temp_dir(self), 2) | {"CUDA_VISIBLE_DEVICES": "0,0"}
        expected = [f"{socket.gethostname()} 0000:0{slot}:00.0" for slot in range(2)]
        self.assertEqual(helpers.python("-c", _PRINT, env=env).stdout.splitlines(), expected)


if __name__ == "__main__":
    absltest.main()
