"""The directory format of a recording, shared by the recorder, the supervisor and the recording source."""
