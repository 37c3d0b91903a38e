"""One stream's life. Events flow Attempt -> Stream -> Reader."""
