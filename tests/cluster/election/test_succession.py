from umbel.cluster.election.succession import succession_rank


def test_best_placed_voter_succeeds_and_the_former_comes_last():
    means = {"N1": 0.245, "N2": 0.108, "N3": 0.110, "N4": 0.125}  # the paper's Fig. 1
    voters = ["N1", "N2", "N3"]
    assert [succession_rank(name, voters, means, "N2") for name in voters] == [1, 2, 0]
    assert [succession_rank(name, voters, {}, None) for name in voters] == [0, 1, 2]
