"""FedQ's mathematics, as pure functions on arrays.

Read it in the order in which the data flows:

1. `summary.contribute`: a site reduces its embeddings to one message.
2. `server.fuse`: the server's five steps turn the messages into one geometry of the classes.
3. `readout`: the same messages give a classifier for each encoder. `transport` is its largest kind.
4. `own_head`: a site chooses between that classifier, one of its own, and a blend of the two.

Shapes are written with n images, d features, m anchors, C classes, K sites and rank r.
"""
