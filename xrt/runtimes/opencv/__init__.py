"""OpenCV's dnn module, on the CPU."""

from xrt.extend import Releases, Runtime

_SCRIPT = """\
def run(path, feeds, outputs):
    import cv2

    net = cv2.dnn.readNetFromONNX(path)
    for name, value in feeds.items():
        net.setInput(cv2.Mat(np.ascontiguousarray(value), wrap_channels=False), name)
    return net.forward(list(outputs))
"""

RUNTIME = Runtime(
    name="opencv",
    format="onnx",
    adapter="xrt.runtimes.opencv.adapter",
    title="OpenCV",
    witness=True,
    packages=("opencv-python-headless", "opencv-python", "opencv-contrib-python-headless", "opencv-contrib-python"),
    # Earlier wheels were built for NumPy 1.
    releases=Releases("opencv-python-headless", oldest="4.10.0.84"),
    script=lambda mode, device: _SCRIPT,
)
