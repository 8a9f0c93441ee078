"""The plan and the state machine. Nothing here touches a file, socket or clock."""
