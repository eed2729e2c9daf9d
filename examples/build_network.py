"""Build a network by hand, run it and save it: python examples/build_network.py [OUT.onnx]"""

import argparse

import numpy as np

import strop


def edge_detector() -> strop.Graph:
    """Sobel's filter, for grey pictures of any size."""
    across = np.array([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]], np.float32) / 4
    g = strop.Builder()
    picture = g.input("picture", ("batch", "height", "width", 1))
    with g.layer("gradients"):
        gradients = g.conv(picture, g.constant(np.stack([across, across.T])[..., None]))
    with g.layer("strength"):
        strength = g.elementwise("sqrt", g.reduce("sum", g.mul(gradients, gradients), -1))
    return g.build({"edges": strength})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", nargs="?", help="where to save the network")
    arguments = parser.parse_args()

    graph = edge_detector()
    model = strop.compile(graph)
    picture = np.zeros((1, 5, 8, 1), np.float32)
    picture[:, :, 4:] = 1
    print(model(picture)[0])
    print(model.explain())
    if arguments.out:
        strop.save(graph, arguments.out)


if __name__ == "__main__":
    main()
