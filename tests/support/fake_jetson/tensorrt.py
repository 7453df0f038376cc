import sys

from tests.support import fake_gpu

sys.modules[__name__] = fake_gpu.create_tensorrt_module()
if "edge.backends.tensorrt.runner" in sys.modules:  # not in a builder, which does not use CUDA
    from edge.backends.tensorrt import cuda
    from edge.inference import variant_selection
    from tests.support.fake_cuda import FakeCuda

    cuda.runtime = fake_gpu.cuda = FakeCuda(integrated=True)
    variant_selection.BENCHMARK_DURATION_S = 0.02
