// The release of UCX whose UCT queries rucx has.
#ifndef UCT_VERSION_H_
#define UCT_VERSION_H_

#define UCT_MAJOR_BIT 24
#define UCT_MINOR_BIT 16
#define UCT_VERSION(major, minor) ((major) << UCT_MAJOR_BIT | (minor) << UCT_MINOR_BIT)
#define UCT_API UCT_VERSION(1, 22)
#define UCT_VERNO_STRING "1.22.0"

// The major number is 0, because UCT's data path is not here. Open MPI's configure tests these two,
// and builds its `uct` BTL only for 1.9 and later, or in Open MPI 4 for a minor number up to 8.
#define UCT_VERNO_MAJOR 0
#define UCT_VERNO_MINOR 22
#define UCT_VERNO_PATCH 0

#endif
