/* A work-group on xpu's own CPU backend: what its thread pool tells a kernel. */
typedef struct xpu_impl_group {
  uint32_t id[3], count[3], size[3];
  uint32_t next, items; /* the first work-item that has not started, and how many there are */
  uint32_t thread;      /* below the pool's size, and different for groups that run at once */
  void (*barrier)(struct xpu_impl_group*);
} xpu_impl_group;
