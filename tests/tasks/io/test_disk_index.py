import random

from tokenmill.tasks.io.disk_index import DiskIndex, DiskList, DiskMap


def test_shelves_act_as_a_list_and_a_dict(tmp_path):
    rng = random.Random(0)
    with DiskIndex(tmp_path) as disk_index:
        items, on_disk = [{"n": rng.random()} for _ in range(200)], DiskList(disk_index)
        for index in rng.sample(range(200), 200):
            on_disk[index] = items[index]
        assert (list(on_disk), on_disk[-1], on_disk[190:300]) == (items, items[-1], items[190:])

        plain, mapped = {}, DiskMap(disk_index)
        for number in range(1000):
            key = "".join(rng.choices("01é/", k=3))
            if rng.random() < 0.3:
                assert mapped.pop(key) == plain.pop(key, None)
            else:
                mapped[key] = plain[key] = number
            assert list(mapped.values(key[:1])) == [plain[name] for name in sorted(plain) if name[0] == key[0]]
