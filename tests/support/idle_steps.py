"""Gives model stages the memory for only one of them at a time."""

from pathlib import Path

from omnistage import WorkerExtension, rpc_method


class RoomForOne(WorkerExtension):
    """While a stage has its weights, the file `room` in the working folder has its name."""

    def setup(self):
        weights, room = self._engine._weights, Path("room").absolute()
        bring_back, discard = weights.bring_back, weights.discard

        def take_room():
            if room.exists() and room.read_text() != self.stage:
                raise MemoryError(f"{room.read_text()} has the memory")
            room.write_text(self.stage)

        def give_room():
            if room.exists() and room.read_text() == self.stage:
                room.unlink()
            discard()

        take_room()
        weights.bring_back = lambda load_again: take_room() or bring_back(load_again)
        weights.discard = give_room

    @rpc_method(drain=False)
    def devices(self):
        return [*{each.device.type for each in self.model.transformer.parameters()}]
