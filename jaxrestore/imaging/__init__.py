"""Operations on image arrays of shape (height, width, channels), with no file I/O."""
