/* Prints what libucs' parser makes of tables, variables and values. Built on UCX's headers, it must
 * print the same on UCX and on rucx. */
#include <stdlib.h>
#include <string.h>

#include <ucs/config/parser.h>
#include <ucs/debug/log_def.h>
#include <ucs/profile/profile_defs.h>

typedef struct {
    ucs_log_component_config_t log;
    unsigned depth;
} base_t;

typedef struct {
    base_t base;
    char *note;
} middle_t;

typedef struct {
    middle_t middle;
    int whole, flag, ternary, ternary_auto, on_off;
    unsigned count, colour;
    unsigned long big, units;
    size_t size;
    uint64_t modes;
    char *text;
    ucs_config_names_array_t names;
    UCS_CONFIG_ARRAY_FIELD(size_t, sizes) sizes;
    ucs_config_allow_list_t allowed;
} options_t;

static const char *colours[] = {"red", "green", "Blue", NULL};
static UCS_CONFIG_DEFINE_ARRAY(sizes, sizeof(size_t), UCS_CONFIG_TYPE_MEMUNITS);

static ucs_config_field_t base_table[] = {
    {"LOG_LEVEL", "warn", "The level.", offsetof(base_t, log), UCS_CONFIG_TYPE_LOG_COMP},
    {"DEPTH", "1", "Two\nlines.", offsetof(base_t, depth), UCS_CONFIG_TYPE_UINT},
    {NULL}};

static ucs_config_field_t middle_table[] = {
    {"", "", NULL, offsetof(middle_t, base), UCS_CONFIG_TYPE_TABLE(base_table)},
    {"NOTE", "none", "A line with its end.\n", offsetof(middle_t, note), UCS_CONFIG_TYPE_STRING},
    {NULL}};

#define FIELD(name, given, member, ...) {name, given, "Help.", offsetof(options_t, member), __VA_ARGS__}
static ucs_config_field_t table[] = {
    FIELD("TL_", "DEPTH=2;NOTE=changed", middle, UCS_CONFIG_TYPE_TABLE(middle_table)),
    FIELD("WHOLE", "-3", whole, UCS_CONFIG_TYPE_INT),
    FIELD("FLAG", "y", flag, UCS_CONFIG_TYPE_BOOL),
    FIELD("TERNARY", "try", ternary, UCS_CONFIG_TYPE_TERNARY),
    FIELD("TERNARY_AUTO", "auto", ternary_auto, UCS_CONFIG_TYPE_TERNARY_AUTO),
    FIELD("ON_OFF", "auto", on_off, UCS_CONFIG_TYPE_ON_OFF_AUTO),
    FIELD("COUNT", "7", count, UCS_CONFIG_TYPE_UINT),
    FIELD("OLD_COUNT", NULL, count, UCS_CONFIG_TYPE_UINT),
    FIELD("COLOUR", "green", colour, UCS_CONFIG_TYPE_ENUM(colours)),
    FIELD("BIG", "5000000000", big, UCS_CONFIG_TYPE_ULONG),
    FIELD("UNITS", "auto", units, UCS_CONFIG_TYPE_ULUNITS),
    FIELD("SIZE", "4k", size, UCS_CONFIG_TYPE_MEMUNITS),
    FIELD("MODES", "", modes, UCS_CONFIG_TYPE_BITMAP(ucs_profile_mode_names)),
    FIELD("TEXT", "", text, UCS_CONFIG_TYPE_STRING),
    FIELD("NAMES", "a,b", names, UCS_CONFIG_TYPE_STRING_ARRAY),
    FIELD("SIZES", "", sizes, UCS_CONFIG_TYPE_ARRAY(sizes)),
    FIELD("ALLOWED", "all", allowed, UCS_CONFIG_TYPE_ALLOW_LIST),
    {NULL}};
UCS_CONFIG_DECLARE_TABLE(table, "Test", "TL_OWN_", options_t)

static const char *values[] = {
    "", "0", "1", "2", "-1", "+5", " 12", "017", "0x1f", "0x", "4294967295", "4294967296", "99999999999",
    "9223372036854775807", "12abc", "1.5", "1e3", "4k", "4K", "3kb", "2MB", "1g", "5T", "1025", "1048576", "7b", "1kib",
    "4 k", "k", "inf", "INF", "auto", "Auto", "y", "Y", "yes", "n", "NO", "on", "off", "try", "MAYBE", "true",
    "red", "BLUE", "purple", "debug", "Poll", "print", "log", "accum,log", "log,,accum", "log,x", "all", "^all",
    "all,a", "a,all", "^a,b", "^", "a", "a,b,", ",a", "a,,b", ",", "a, b", "1k,2,inf", "1k,x", "\xe9\xff"};

/* The members themselves, so that a fault of reading cannot hide behind one of printing. */
static void dump(const options_t *it)
{
    printf(" %d %u <%s> %d %d %d %d %d %u %u %lu %lu %zu %lu <%s> %u:", it->middle.base.log.log_level, it->middle.base.depth,
           it->middle.note, it->whole, it->flag, it->ternary, it->ternary_auto, it->on_off, it->count, it->colour, it->big,
           it->units, it->size, it->modes, it->text, it->names.count);
    for (unsigned i = 0; i < it->names.count; i++)
        printf("<%s>", it->names.names[i]);
    for (unsigned i = 0; i < it->sizes.count; i++)
        printf(" %zu", it->sizes.sizes[i]);
    printf(" mode %d:", it->allowed.mode);
    for (unsigned i = 0; i < it->allowed.array.count; i++)
        printf("<%s>", it->allowed.array.names[i]);
    putchar('\n');
}

static void print(const options_t *options, unsigned flags, const char *filter)
{
    ucs_config_parser_print_opts(stdout, "Title", options, table, "TL_OWN_", "APP_LIB_", flags, filter);
}

/* Sets a value, and shows the outcome on a copy that outlives the original. */
static void set(const char *prefix, const char *name, const char *value)
{
    options_t options = {0}, copy = {0};

    if (ucs_config_parser_fill_opts(&options, &table_config_entry, "APP_LIB_", 0) != UCS_OK)
        abort();
    printf("set %s%s=<%s>: %d", prefix ? "prefixed " : "", name, value,
           ucs_config_parser_set_value(&options, table, prefix, name, value));
    printf(" %d", ucs_config_clone_table(&options, &copy, table));
    ucs_config_parser_release_opts(&options, table);
    dump(&copy);
    print(&copy, UCS_CONFIG_PRINT_CONFIG, name);
    ucs_config_release_table(&copy, table);
}

/* Fills the options with one more variable set, which stays. */
static void fill(const char *variable, const char *value, int ignore_errors)
{
    options_t options = {0};
    ucs_status_t status;

    setenv(variable, value, 1);
    status = ucs_config_parser_fill_opts(&options, &table_config_entry, "APP_LIB_", ignore_errors);
    printf("fill %s=%s: %d, flags %d", variable, value, status, table_config_entry.flags);
    if (status == UCS_OK) {
        dump(&options);
        ucs_config_parser_release_opts(&options, table);
    } else {
        putchar('\n');
    }
}

int main(void)
{
    const char *patterns[] = {"DEPTH", "TL_DEPTH", "TL_OWN_DEPTH", "COUNT", "TL_OWN_COUNT", "count", "*COUNT", "TERN*", "BI?", "NO"};
    options_t options;
    char cut[8];

    for (size_t i = 0; i < sizeof values / sizeof *values; i++) {
        set(NULL, "LOG_LEVEL", values[i]);
        for (ucs_config_field_t *field = table + 1; field->name; field++)
            set(NULL, field->name, values[i]);
    }
    for (size_t i = 0; i < sizeof patterns / sizeof *patterns; i++) {
        set(NULL, patterns[i], "0");
        set("TL_OWN_", patterns[i], "0");
    }

    /* From the weakest spelling of a name to the strongest. ucx.conf has one for TEXT and one for BIG. */
    fill("LIB_DEPTH", "10", 0);
    fill("LIB_TL_DEPTH", "11", 0);
    fill("LIB_TL_OWN_DEPTH", "12", 0);
    fill("APP_LIB_DEPTH", "13", 0);
    fill("APP_LIB_TL_DEPTH", "14", 0);
    fill("APP_LIB_TL_OWN_DEPTH", "15", 0);
    fill("LIB_COUNT", "16", 0);
    fill("OTHER_LIB_TL_OWN_COUNT", "17", 0);
    fill("LIB_TL_OWN_OLD_COUNT", "18", 0);
    fill("LIB_TL_OWN_BIG", "19", 0);
    fill("LIB_TL_OWN_SIZE", "much", 0);
    fill("LIB_TL_OWN_SIZE", "much", 1);
    fill("APP_LIB_TL_OWN_SIZE", "1m", 0);
    unsetenv("LIB_TL_OWN_SIZE");

    ucs_config_parser_fill_opts(&options, &table_config_entry, "APP_LIB_", 0);
    for (unsigned flags = 0; flags < 32; flags++) {
        printf("flags %u\n", flags);
        print(&options, flags, NULL);
        print(&options, flags, "no such name");
    }
    printf("changes %d", ucs_config_sscanf_table("COUNT=3;;TL_NOTE=a,b;", &options, table));
    printf(" %d", ucs_config_sscanf_table("COUNT", &options, table));
    printf(" %d", ucs_config_sscanf_table("NONE=1", &options, table));
    dump(&options);
    ucs_config_sprintf_ulong(cut, sizeof cut, &(unsigned long){1234567890}, NULL);
    puts(cut);
    ucs_config_parser_release_opts(&options, table);
    puts("end");
    return 0;
}
