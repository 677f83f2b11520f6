// A SPANK plugin for the tests. It gives each node a disk of its own, and stands in for pyxis 0.24.
//
// Like pyxis, it enters the container before any task prolog runs, reads PYXIS_CONTAINER_* where no
// option is given, and fails a task over a missing source whatever the mount's flags. An image is a
// folder. The container has the host's system folders, a read-only root and an empty /tmp.

#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

// The part of Slurm's interface that is used here, so that the tests need no headers.
struct option {
  const char *name, *value_name, *help;
  int takes_value, number;
  int (*take)(int number, const char *value, int is_remote);
};
int spank_option_register(void *spank, struct option *option);
int spank_getenv(void *spank, const char *name, char *value, int size);
const char plugin_name[] = "pyxis", plugin_type[] = "spank";
const unsigned plugin_version = SLURM_VERSION, spank_plugin_version = 1;

enum { IMAGE, MOUNTS, READONLY, OPTIONS };
static char given[OPTIONS][4096];

static int take(int number, const char *value, int is_remote) {
  snprintf(given[number], sizeof given[number], "%s", value ? value : "");
  return 0;
}

int slurm_spank_init(void *spank, int count, char **arguments) {
  static struct option options[] = {
      {"container-image", "FOLDER", "", 1, IMAGE, take},
      {"container-mounts", "LIST", "", 1, MOUNTS, take},
      {"container-readonly", NULL, "", 0, READONLY, take},
  };
  for (int number = 0; number < OPTIONS; number++) spank_option_register(spank, &options[number]);
  return 0;
}

static char *text(const char *format, ...) {
  char *made;
  va_list values;
  va_start(values, format);
  if (vasprintf(&made, format, values) < 0) abort();
  va_end(values);
  return made;
}

static void check(int status, const char *what) {
  if (status < 0) err(1, "pyxis: %s", what);
}

static void write_file(const char *path, const char *content) {
  int file = open(path, O_WRONLY);
  check(write(file, content, strlen(content)), path);
  close(file);
}

static void unshare_mounts(void) {
  char *user = text("%d %d 1", getuid(), getuid()), *group = text("%d %d 1", getgid(), getgid());
  prctl(PR_SET_DUMPABLE, 1);
  check(unshare(CLONE_NEWUSER | CLONE_NEWNS), "unshare");
  write_file("/proc/self/setgroups", "deny");
  write_file("/proc/self/uid_map", user);
  write_file("/proc/self/gid_map", group);
}

static void bind(const char *source, char *target) {
  struct stat found;
  check(stat(source, &found), source);
  for (char *slash = target; (slash = strchr(slash + 1, '/')); *slash = '/') {
    *slash = '\0';
    mkdir(target, 0755);
  }
  S_ISDIR(found.st_mode) ? mkdir(target, 0755) : mknod(target, S_IFREG, 0);
  check(mount(source, target, NULL, MS_BIND | MS_REC, NULL), target);
}

static void enter(const char *root, char *mounts) {
  const char *system[] = {"/usr", "/bin", "/lib", "/lib64", "/etc", "/dev", "/proc", NULL};
  check(mount("tmpfs", root, "tmpfs", 0, NULL), root);
  for (const char **folder = system; *folder; folder++)
    if (!access(*folder, F_OK)) bind(*folder, text("%s%s", root, *folder));
  mkdir(text("%s/tmp", root), 0755);
  check(mount("tmpfs", text("%s/tmp", root), "tmpfs", 0, NULL), "/tmp");
  for (char *entry; (entry = strsep(&mounts, ","));) {
    char *source = strsep(&entry, ":"), *target = strsep(&entry, ":");
    bind(source, text("%s%s", root, target ? target : source));
  }
  check(mount(NULL, root, NULL, MS_REMOUNT | MS_BIND | MS_RDONLY, NULL), root);
  check(chroot(root), root);
  check(chdir("/"), "/");
}

// The argument is a folder in which a task sees its own node's folder as `local`.
int slurm_spank_task_init(void *spank, int count, char **arguments) {
  char node[64];
  spank_getenv(spank, "SLURMD_NODENAME", node, sizeof node);
  unshare_mounts();
  bind(text("%s/%s", arguments[0], node), text("%s/local", arguments[0]));

  char *image = given[IMAGE], *mounts = given[MOUNTS];
  if (!*image) spank_getenv(spank, "PYXIS_CONTAINER_IMAGE", image, sizeof given[IMAGE]);
  if (!*mounts) spank_getenv(spank, "PYXIS_CONTAINER_MOUNTS", mounts, sizeof given[MOUNTS]);
  if (*image) enter(image, *mounts ? mounts : NULL);
  return 0;
}
