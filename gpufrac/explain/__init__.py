"""`gpufrac explain`: `fetch` reads a pod, `story` says what became of it, and `view` draws that."""
