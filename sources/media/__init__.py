"""What `sl.audio` and `sl.video` rest on: containers, FFmpeg, and the way a sound is read and a frame is shown."""
