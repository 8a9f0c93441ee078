"""The planner and the scheduler: pure logic that touches no file, socket or clock."""
