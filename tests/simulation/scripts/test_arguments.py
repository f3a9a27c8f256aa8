from umbel.simulation.scripts.arguments import present_arguments


def test_each_way_to_write_an_argument_gives_a_key_and_nothing_is_lost():
    words = ["a.csv", "b.csv", "--rounds", "5", "--fast", "--lr=0.1", "model.depth=007"]
    assert present_arguments(words) == {
        "argument": "a.csv",
        "argument 2": "b.csv",
        "--rounds": 5,
        "--fast": "given",
        "--lr": "0.1",
        "model.depth": "007",
    }
