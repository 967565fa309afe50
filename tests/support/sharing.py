"""What tests of sharing between processes run on the other side."""

import cudamem as cm

POOLS = {
    "pages": "cm.MemPool(backing='pages')",
    "slabs": "cm.MemPool(backing='slabs')",
    "driver": "cm.DriverMemPool(handle_type='posix_file_descriptor')",
}


def follow_then_lead(pipe):
    handle = pipe.recv()
    stream = cm.Stream()
    with handle.open() as event:
        pipe.send((event.device.uuid, event.ipc_handle() == handle))
        pipe.recv()  # the parent has recorded it, on a held stream
        pipe.send(event.query())
        event.synchronize()
        with cm.testing.hold(stream):
            event.record(stream)
            pipe.send("recorded")
            pipe.recv()
        stream.synchronize()
